# Supplement 7.7.2: transfer from a nominally trained ResNet-50, with new augmentations in each of 150 epochs.
data: {train: data/caltech256/train, test: data/caltech256/test}
out: runs/gupta-amin-2022/caltech256
images: {views: 150}
head: {name: paper}
decoder: score-sum
baselines: true
grid:
  code.name: [ip, dense, hadamard, one-vs-rest]
  code.columns: [257, 514]
