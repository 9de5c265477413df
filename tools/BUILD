exports_files([
    "elastic_soak",
    "soak",
    "unify",
])
