train: tune_script.py:train
params:
  lr: {low: 1e-4, high: 1e-1, log: true}
  width: [32, 128]
  epochs: 8
objective: accuracy
maximize: [accuracy]
budget: {trials: 24}
