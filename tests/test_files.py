from tdtools.files import writing


def test_a_replaced_file_keeps_its_permissions(save):
    path = save(b"old")
    path.chmod(0o600)
    with writing(path) as file:
        file.write(b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)
