# Figure 1: the modified Reed-Muller code with 0 to 3 codewords replaced by complements, on the artificial data.
data: {train: data/hirasawa/gaussian-8.npz}
out: runs/hirasawa-2022/complements-gaussian
code: {assignment: given}
head: {name: mlp}
decoder: posterior
grid:
  code.name:
    - data/hirasawa/complements-0.csv
    - data/hirasawa/complements-1.csv
    - data/hirasawa/complements-2.csv
    - data/hirasawa/complements-3.csv
