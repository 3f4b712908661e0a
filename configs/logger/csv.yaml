csv:
  _target_: lightning.pytorch.loggers.CSVLogger
  name: csv
  flush_logs_every_n_steps: 1  # Lightning's default never meets a logged step, so the file would appear only at the end
