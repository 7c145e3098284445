# The 784-1200-1200-10 deep belief network on MNIST, fine-tuned with dropout. All trials share one pre-training.
name: mnist-dbn
model: dbn
data: mnist
params:
  p_h: {low: 0.4, high: 1}
  lambda1: {low: 1e-9, high: 1e-5, log: true}
  lambda2: {low: 1e-8, high: 1e-4, log: true}
  eta: {low: 0.05, high: 0.6, log: true}
  fine_tuning: dropout
  epochs: 20
budget: {trials: 64}
confirm: {top: 3, seeds: 3}
