# Section 7.3 and supplement E.6: the model size after pruning that costs under 1 point of validation accuracy.
data: {train: data/dmoz/train.svm, test: data/dmoz/test.svm}
out: runs/evron-2018/dmoz-pruned
code: {assignment: random}
head: {name: arow, prune_loss: 0.01}
decoder: exponential
grid:
  code.name: [trellis]
  code.width: [2, 3, 5, 10, 20, 30, 40, 50]
  seed: [0, 1, 2, 3, 4]
