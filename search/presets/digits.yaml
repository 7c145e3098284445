# A small network on scikit-learn's 8x8 digits: under half a minute on two cores.
name: digits
model: sresnet
data: digits
params:
  p_s: {low: 0, high: 1}
  p_h: {low: 0.6, high: 1}
  lambda1: {low: 1e-7, high: 1e-3, log: true}
  lambda2: {low: 1e-5, high: 1e-2, log: true}
  eta: {low: 0.01, high: 0.5, log: true}
  depth: 8
  dense: 48
  epochs: 12
  batch_size: 64
  schedule: cosine
budget: {trials: 32}
confirm: {top: 3, seeds: 3}
