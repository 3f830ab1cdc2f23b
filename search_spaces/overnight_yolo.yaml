# Finds the fastest HEF of an Ultralytics YOLO that still gives the same boxes. It ends at 07:00.
# Copy this file beside your model, and set the first three entries.
model: best.onnx
arch: hailo8l
calibration:
  data: photos                # about 1,200 frames from the real camera are best

nms: auto                     # HailoRT decodes the boxes; YOLOv10 and 26 get a tail.onnx
space:                        # resolution and end_nodes are chosen to suit the model and the photos
  optimization_level: [0, 1, 2]
  compression_level: [0, 1, 2]
  max_utilization: [default, 0.8, 0.9, 1.0]
  compiler_effort: [0, 1, max]
  fps_target: none            # most YOLOs need several contexts, where the compiler ignores it
  extra:
    row_buffers: ["", "allocator_param(enable_partial_row_buffers=disabled)"]

goal:
  maximize: fps
  min_accuracy_kept: 0.95
budget: {until: "07:00"}
# device: {host: pi@raspberrypi, batch_size: 1}
