# Sections 7.1 and 7.2, and supplement E.2 to E.5: accuracy against the width. LTLS is width 2 with the decoder squared.
data: {train: data/imagenet/train.svm, test: data/imagenet/test.svm}
out: runs/evron-2018/imagenet
code: {assignment: random}
head: {name: arow}
decoder: exponential
grid:
  code.name: [trellis, one-vs-rest]
  code.width: [2, 5, 10, 15, 20, 30]
  seed: [0, 1, 2, 3, 4]
