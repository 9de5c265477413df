exports_files(["unify"])
