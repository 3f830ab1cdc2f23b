"""An Optuna sampler for costly candidates. It knows nothing of Hailo."""
