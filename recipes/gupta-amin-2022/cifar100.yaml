# Supplement 7.7.2: transfer from a nominally trained ResNet-50, with new augmentations in each of 150 epochs.
data: {train: data/cifar100/train, test: data/cifar100/test}
out: runs/gupta-amin-2022/cifar100
images: {views: 150}
head: {name: paper}
decoder: score-sum
baselines: true
grid:
  code.name: [ip, dense, hadamard, one-vs-rest]
  code.columns: [100, 200]
