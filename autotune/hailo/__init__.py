"""What is known of Hailo's tools: scripts, logs, devices, and how to run them safely."""
