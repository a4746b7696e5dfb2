# Sections 7.1 and 7.2, and supplement E.2 to E.5: accuracy against the width. LTLS is width 2 with the decoder squared.
data: {train: data/aloi/train.svm, test: data/aloi/test.svm}
out: runs/evron-2018/aloi
code: {assignment: random}
head: {name: arow}
decoder: exponential
grid:
  code.name: [trellis, one-vs-rest]
  code.width: [2, 3, 5, 7, 10, 15, 20]
  seed: [0, 1, 2, 3, 4]
