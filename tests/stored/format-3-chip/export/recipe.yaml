# Trial 0 of model. To build it again, for example on a retrained model:
#   autotune build recipe.yaml MODEL --calib PHOTOS -o FOLDER
recipe_format: 1
arch: hailo8l
resolution: 64x64    # height x width; the model is resized to this
native_resolution: 64x64    # used as the reference only if the model has no fixed size
net_name: model
end_nodes:    # the ONNX nodes where the chip's part ends
  - /model.22/cv2.0/cv2.0.2/Conv
  - /model.22/cv3.0/cv3.0.2/Conv
  - /model.22/cv2.1/cv2.1.2/Conv
  - /model.22/cv3.1/cv3.1.2/Conv
  - /model.22/cv2.2/cv2.2.2/Conv
  - /model.22/cv3.2/cv3.2.2/Conv

preprocessing:    # how a photo becomes the model's input; mean and std are in 0-255 units
  mean: [0.0, 0.0, 0.0]
  std: [255.0, 255.0, 255.0]
  channels: rgb
  fit: letterbox
  resampling: bilinear

goal:    # `autotune build` exits with 1 if the result misses this
  maximize: fps
  min_accuracy_kept: 0.95

settings:    # these are written into the script
  optimization_level: 0    # Higher levels keep more accuracy, and take longer. 3 needs 256 images, and 4 needs 1,024.
  compression_level: 0    # Each step puts 20% more of the weights in 4 bits.
  max_utilization: default    # The share of the chip that the compiler may use, or {control: 0.9, memory: 0.8}.
  compiler_effort: 1    # How long the compiler searches. 2 and max choose their own max_utilization and fps_target.
  fps_target: none    # The frame rate that the compiler aims at. It is ignored on several contexts.
repairs: []    # changes to the script that got past a failure, or won accuracy back
add_nms: true    # generate NMS for the model's head, with its own class count

script: |
  input_normalization1 = normalization([0.0, 0.0, 0.0], [255.0, 255.0, 255.0])
