# Sections 7.1 and 7.2, and supplement E.2 to E.5: accuracy against the width. LTLS is width 2 with the decoder squared.
# The paper's one-vs-rest model has 38 GB. To train it, pass --code one-vs-rest --seed 0.
data: {train: data/dmoz/train.svm, test: data/dmoz/test.svm}
out: runs/evron-2018/dmoz
code: {assignment: random}
head: {name: arow}
decoder: exponential
grid:
  code.name: [trellis]
  code.width: [2, 3, 5, 10, 20, 30, 40, 50]
  seed: [0, 1, 2, 3, 4]
