"""Reading labelled sets: Ultralytics data.yaml, YOLO label files, COCO JSON and class folders."""
