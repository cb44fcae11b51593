"""Discovery of subjects and their scans, cohort manifests, and per-subject results."""
