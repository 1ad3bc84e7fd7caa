def test_a_rebuild_compiles_the_launchers_files_that_it_replaced(build):
    launcher = build("--install") / ".ttbundle/ttbundle/runtime"
    (launcher / "run.py").write_text("# An older version's.")
    (compiled,) = launcher.glob("__pycache__/run.*.pyc")
    compiled.unlink()
    build()
    assert compiled.exists()
