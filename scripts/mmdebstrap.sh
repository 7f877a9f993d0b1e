# For the scripts that build a Debian root without a container registry. They source this.

# scripts/build-base-images fetches wheels for this release's Python and glibc.
suite=trixie
keyring=/usr/share/keyrings/debian-archive-keyring.gpg
sudo=$([ "$(id -u)" = 0 ] || echo sudo -E)
PATH=$PATH:/usr/sbin

ensure_mmdebstrap() {
    command -v mmdebstrap >/dev/null && [ -e $keyring ] && return
    command -v apt-get >/dev/null || {
        echo "The test images need mmdebstrap and $keyring. Install them."
        exit 1
    }
    echo "Installing mmdebstrap with apt-get."
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
        mmdebstrap debian-archive-keyring >/dev/null
}

# Arguments: the packages with commas between them, the tar to write, and options of mmdebstrap.
bootstrap() (
    ensure_mmdebstrap
    # Where apt gets Debian from. Empty on other systems, which leaves the choice to mmdebstrap.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)
    scratch=$(mktemp -d)
    # If it is interrupted, it may leave /proc mounted in there.
    trap '$sudo rm -rf --one-file-system "$scratch"' EXIT
    # Not debootstrap, which cannot resolve the virtual package that skopeo depends on.
    $sudo mmdebstrap --variant=apt --include="$1" --keyring=$keyring "${@:3}" \
        $suite "$scratch/root" $mirror >"$scratch/log" 2>&1 || { tail "$scratch/log"; exit 1; }
    $sudo tar -C "$scratch/root" -c --xattrs --numeric-owner --exclude='./var/cache/apt/*' \
        --exclude='./var/lib/apt/lists/*' --exclude='./usr/share/doc/*' \
        --exclude='./usr/share/locale/*' . >"$2"
)
