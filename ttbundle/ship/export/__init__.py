"""Files for tools that people already run: systemd, container builders, Kubernetes, SBOM scanners."""
