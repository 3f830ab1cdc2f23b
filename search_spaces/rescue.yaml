# For a model that does not compile. It looks for any cheap variant that builds, and shows why others fail.
# Copy this file beside your model, and set the first three entries.
model: best.onnx
arch: hailo8l
calibration:
  data: photos

space:                        # every proposed resolution and end_nodes entry may be tried
  optimization_level: 0       # the level never decides whether a graph fits
  compression_level: [0, 2]   # fewer bytes of weights can save a context
  max_utilization: [default, 0.9, 1.0]    # higher values have fixed failures; lower ones have not
  compiler_effort: [0, 1]     # not max, which hides the layer that fails
  fps_target: none
  extra:
    contexts: ["", "context_switch_param(mode=enabled)"]
    reshapes: ["", "allocator_param(automatic_reshapes=disabled)"]

goal:
  min_accuracy_kept: 0.8      # raise it later, with resume --min-accuracy-kept
budget: {hours: 6}
limits: {compile: 1h, stall: 20m}
