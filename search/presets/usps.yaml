# The 54-layer maxout S-ResNet on USPS. The baseline is the paper's setting.
name: usps
model: sresnet
data: usps
params:
  p_s: {low: 0, high: 1}
  p_h: {low: 0.5, high: 1}
  lambda1: {low: 1e-7, high: 1e-4, log: true}
  lambda2: {low: 1e-5, high: 1e-2, log: true}
  eta: {low: 0.01, high: 0.5, log: true}
  depth: 54
  epochs: 100
baseline: {p_s: 0.8, p_h: 0.7, lambda1: 1e-5, lambda2: 1e-3, eta: 0.1}
budget: {trials: 256}
