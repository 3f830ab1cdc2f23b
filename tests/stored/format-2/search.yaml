model: model.onnx
arch: hailo8l
calibration: photos
space:
  optimization_level:
  - 0
  - 2
  compression_level: 0
  max_utilization:
  - default
  - 0.9
  compiler_effort: 1
  fps_target: none
  resolution: native
script: base.alls
goal:
  min_agreement: 0.5
budget:
  trials: 5
