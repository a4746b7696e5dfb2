# Sections 7.1 and 7.2, and supplement E.2 to E.5: accuracy against the width. LTLS is width 2 with the decoder squared.
data: {train: data/sector/train.svm, test: data/sector/test.svm}
out: runs/evron-2018/sector
code: {assignment: random}
head: {name: arow}
decoder: exponential
grid:
  code.name: [trellis, one-vs-rest]
  code.width: [2, 4, 5, 7, 10]
  seed: [0, 1, 2, 3, 4]
