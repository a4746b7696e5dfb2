# Supplement 7.7.2: transfer from the adversarially trained ResNet-50 of Salman et al. (2020), at an L2 epsilon of 0.05.
data: {train: data/caltech256/train, test: data/caltech256/test}
out: runs/gupta-amin-2022/caltech256-robust
images: {views: 150, backbone: data/resnet50_l2_eps0.05.ckpt}
head: {name: paper}
decoder: score-sum
baselines: true
grid:
  code.name: [ip, dense, hadamard, one-vs-rest]
  code.columns: [257, 514]
