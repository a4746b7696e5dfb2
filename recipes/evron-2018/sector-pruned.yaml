# Section 7.3 and supplement E.6: the model size after pruning that costs under 1 point of validation accuracy.
data: {train: data/sector/train.svm, test: data/sector/test.svm}
out: runs/evron-2018/sector-pruned
code: {assignment: random}
head: {name: arow, prune_loss: 0.01}
decoder: exponential
grid:
  code.name: [trellis]
  code.width: [2, 4, 5, 7, 10]
  seed: [0, 1, 2, 3, 4]
