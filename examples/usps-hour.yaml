# An hour of two cores on USPS, with the network's size free and no augmentation.
model: sresnet
data: usps
params:
  p_s: {low: 0, high: 1}
  p_h: {low: 0.5, high: 1}
  lambda1: {low: 1e-7, high: 1e-4, log: true}
  lambda2: {low: 1e-4, high: 1e-2, log: true}
  eta: {low: 0.02, high: 0.3, log: true}
  depth: {low: 6, high: 14, step: 2}
  width: {low: 12, high: 32, step: 4}
  dense: 128
  epochs: 20
  batch_size: 64
  schedule: cosine
budget: {time: 1h}
confirm: {top: 2, seeds: 4}
