# A first search of about an hour. It varies resolution and max_utilization, with no costly optimization.
# Copy this file beside your model, and set the first three entries.
model: best.onnx
arch: hailo8l
calibration:
  data: photos

space:
  optimization_level: 0       # about a minute for each resolution
  compression_level: 0
  max_utilization: [default, 0.9]
  compiler_effort: 1
  fps_target: none

goal:
  min_accuracy_kept: 0.9      # low, because a higher optimization_level would recover some accuracy
budget: {hours: 1}
limits: {compile: 30m, stall: 15m}
