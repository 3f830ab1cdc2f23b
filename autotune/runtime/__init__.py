"""What an export runs on the device. It needs only numpy, Pillow and HailoRT."""
