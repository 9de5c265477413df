exports_files([
    "soak",
    "unify",
])
