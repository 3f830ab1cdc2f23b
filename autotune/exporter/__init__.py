"""Writing a build to a folder that can be deployed and built again."""
