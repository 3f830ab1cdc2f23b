"""Running a process under limits: on this machine, in a container or over SSH."""
