# Finds the most accurate HEF that still reaches a given frame rate.
# Copy this file beside your model, and set the first three entries and min_fps.
model: best.onnx
arch: hailo8l
calibration:
  data: photos

space:
  optimization_level: [0, 1, 2, 3]    # 3 is AdaRound. It needs 256 images, and takes hours without a GPU
  compression_level: [0, 1]
  max_utilization: [default, 0.9, 1.0]
  compiler_effort: [1, max]
  fps_target: none

goal:
  maximize: accuracy
  min_fps: 30                 # without a device (see below), the compiler's estimate is used
  min_accuracy_kept: 0.8
budget: {hours: 8}
# device: {host: pi@raspberrypi, batch_size: 1}
