"""Object stores and disks: credentials, retries, versions, and the scratch folder."""
