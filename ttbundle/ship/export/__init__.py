"""Files for the engines that people already run: systemd, container builders, Kubernetes, SBOM scanners."""
