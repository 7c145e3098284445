# An hour of two cores on USPS, with the network's size free and no augmentation.
model: sresnet
data: usps
params:
  p_s: {low: 0, high: 1}
  p_h: {low: 0.5, high: 1}
  lambda1: {low: 1e-7, high: 1e-4, log: true}
  lambda2: {low: 1e-5, high: 1e-2, log: true}
  eta: {low: 0.01, high: 0.5, log: true}
  depth: {low: 8, high: 20, step: 4}
  width: {low: 16, high: 40, step: 8}
  dense: 128
  epochs: 40
  schedule: cosine
budget: {time: 1h}
confirm: {top: 3, seeds: 4}
