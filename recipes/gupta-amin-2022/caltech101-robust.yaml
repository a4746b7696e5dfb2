# Supplement 7.7.2: transfer from the adversarially trained ResNet-50 of Salman et al. (2020), at an L2 epsilon of 1.
data: {train: data/caltech101/train, test: data/caltech101/test}
out: runs/gupta-amin-2022/caltech101-robust
images: {views: 150, backbone: data/resnet50_l2_eps1.ckpt}
head: {name: paper}
decoder: score-sum
baselines: true
grid:
  code.name: [ip, dense, hadamard, one-vs-rest]
  code.columns: [101, 202]
