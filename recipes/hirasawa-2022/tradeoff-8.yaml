# Figure 3: shortened exhaustive codes for 8 classes. For Figure 4, pass data/hirasawa/emnist-8.npz and another --out.
data: {train: data/hirasawa/gaussian-8.npz}
out: runs/hirasawa-2022/tradeoff-8
code: {name: exhaustive, assignment: given}
head: {name: mlp}
decoder: posterior
grid:
  code.columns: [3, 4, 5, 7, 14, 28, 127]
