# The 54-layer maxout S-ResNet on MNIST. The baseline is the paper's setting, but for its 550 epochs.
name: mnist
model: sresnet
data: mnist
params:
  p_s: {low: 0, high: 1}
  p_h: {low: 0.5, high: 1}
  lambda1: {low: 1e-8, high: 1e-4, log: true}
  lambda2: {low: 1e-6, high: 1e-2, log: true}
  eta: {low: 0.01, high: 0.5, log: true}
  depth: 54
  filter_size: 5
  dense: 128
  epochs: 40
  annealed: 0.49
baseline: {p_s: 0.8, p_h: 0.8, lambda1: 1e-6, lambda2: 1e-4, eta: 0.1}
budget: {trials: 64}
confirm: {top: 2, seeds: 4}
