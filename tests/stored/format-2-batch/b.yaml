model: b.onnx
arch: hailo8l
calibration:
  data: photos
  mean:
  - 0
  - 0
  - 0
  std:
  - 255
  - 255
  - 255
  fit: stretch
space:
  optimization_level: 0
  compression_level: 0
  max_utilization: default
  compiler_effort: 1
  fps_target: none
  resolution: native
