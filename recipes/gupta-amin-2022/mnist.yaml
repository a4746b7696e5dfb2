# Supplement 7.7.1: a small convolutional network for each column.
data: {train: data/mnist/train, test: data/mnist/test}
out: runs/gupta-amin-2022/mnist
head: {name: cnn}
decoder: score-sum
baselines: true
grid:
  code.name: [ip, dense, hadamard, one-vs-rest]
  code.columns: [10, 20]
