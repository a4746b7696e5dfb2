# Supplement 7.7.2: transfer from a nominally trained ResNet-50, with new augmentations in each of 150 epochs.
data: {train: data/caltech101/train, test: data/caltech101/test}
out: runs/gupta-amin-2022/caltech101
images: {views: 150}
head: {name: paper}
decoder: score-sum
baselines: true
grid:
  code.name: [ip, dense, hadamard, one-vs-rest]
  code.columns: [101, 202]
