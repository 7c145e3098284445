name: own-model
model: nets.py:build
data: digits
params:
  optimizer: adamw
  eta: {low: 3e-4, high: 3e-2, log: true}
  lambda2: {low: 1e-4, high: 1e-1, log: true}
  epochs: 20
  batch_size: 64
  hidden: [64, 128]
  dropout: {low: 0, high: 0.5}
objective: val_loss
budget: {trials: 64}
