%global _build_id_links none
%global _rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm
%global __os_install_post %{nil}

Name: cellgate
Version: @VERSION@
Release: 1
Summary: @SUMMARY@
License: Apache-2.0
Requires: ca-certificates

%description
%{summary}.

%install
cp -a %{files_from}/usr %{buildroot}

%post -f %{scripts_from}/installed

%postun -f %{scripts_from}/removed

%files
/usr/bin/*
/usr/lib/systemd/*/cellgate.service
/usr/share/bash-completion/completions/cellgate
/usr/share/cellgate
/usr/share/fish/vendor_completions.d/cellgate.fish
/usr/share/man/man1/*
/usr/share/zsh/site-functions/_cellgate
%doc /usr/share/doc/cellgate
