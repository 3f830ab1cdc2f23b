model: model.onnx
arch: hailo8l
calibration: set/data.yaml
space:
  optimization_level: 0
  compression_level: 0
  max_utilization:
  - default
  - 0.85
  compiler_effort: 1
  fps_target: none
  resolution: native
  end_nodes:
    heads:
    - /model.22/cv2.0/cv2.0.2/Conv
    - /model.22/cv3.0/cv3.0.2/Conv
    - /model.22/cv2.1/cv2.1.2/Conv
    - /model.22/cv3.1/cv3.1.2/Conv
    - /model.22/cv2.2/cv2.2.2/Conv
    - /model.22/cv3.2/cv3.2.2/Conv
