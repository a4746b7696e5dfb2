# Supplement 7.7.1: a ResNet-18 for each column.
data: {train: data/cifar10/train, test: data/cifar10/test}
out: runs/gupta-amin-2022/cifar10
head: {name: resnet18}
decoder: score-sum
baselines: true
grid:
  code.name: [ip, dense, hadamard, one-vs-rest]
  code.columns: [10, 20]
