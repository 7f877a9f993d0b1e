"""Ordinary commands for one Debian machine. They run in this order, and build on each other."""

INSTALL = "DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends"


def quietly(text):
    return f"({text}) >/tmp/log 2>&1 || tail /tmp/log"


def once_ready(text):
    return f"for _ in $(seq 600); do {text} 2>/dev/null && break; sleep 0.05; done"


SAME = {
    # Packages.
    "apt-get update": "apt-get update -qq",
    "install": f"{quietly(f'{INSTALL} jq sudo cron')}; echo '[1]' | jq -c .",
    "install postgresql": f"{quietly(f'{INSTALL} postgresql')}; su postgres -c id",
    "install nginx": f"{quietly(f'{INSTALL} nginx')}; stat -c '%U:%G %a' /var/log/nginx/*",
    "dpkg": "dpkg --audit; dpkg --verify sudo jq | grep -v /usr/share; dpkg -S /usr/bin/jq",
    "purge": f"{quietly('apt-get purge -y jq')}; jq",
    "build a package": """mkdir -p /tmp/p/DEBIAN /tmp/p/opt && cd /tmp && touch p/opt/own
        printf 'Package: p\\nVersion: 1\\nArchitecture: all\\nMaintainer: m\\nDescription: d\\n' \\
            > p/DEBIAN/control
        chown agent p/opt/own; dpkg-deb -b p && dpkg -i p.deb >/dev/null; stat -c %U /opt/own""",
    # Users.
    "id": "id; whoami; echo $HOME; umask; hostname",
    "useradd": "useradd -m -G staff -s /bin/bash bob && id bob && stat -c '%U %a' /home/bob",
    "high uid": "useradd -u 60000 high && su high -c 'id -u' && su -s /bin/sh nobody -c id",
    "chpasswd": "echo bob:secret | chpasswd && passwd -S bob | cut -d' ' -f1,2",
    "login shell": "su - bob -c 'echo $HOME $USER $PWD $SHELL; groups'",
    "su with a password": "su agent -c 'echo secret | su bob -c whoami'",
    "runuser": "runuser -u agent -- id",
    "sudo": "echo 'bob ALL=NOPASSWD: ALL' > /etc/sudoers.d/bob; su bob -c 'sudo id -u'",
    "sudo refused": "su agent -c 'sudo -n id'",
    "signal across users": 'sleep 60 & su agent -c "kill $!" 2>/dev/null; echo $?; kill $!',
    # Permissions.
    "chown": "touch /f && chown bob:staff /f && chmod 640 /f && stat -c '%U:%G %a' /f",
    "unreadable": "su agent -c 'cat /f /etc/shadow; touch /usr/new; ls /root'",
    "root reads all": "chmod 0 /f; echo text > /f; cat /f",
    "sticky /tmp": "stat -c %a /tmp /var/tmp /dev/shm; touch /tmp/r; su bob -c 'rm -f /tmp/r'",
    "set-uid": "cp /usr/bin/id /opt; chmod u+s /opt/id; su bob -c '/opt/id -u'",
    "set-gid folder": """cd /dev/shm; install -d -g staff -m 2775 s; su bob -c 'touch s/f'
        stat -c %G s/f; cp -a s /""",
    "file capability": """cp /usr/bin/chown /opt; setcap cap_chown+ep /opt/chown; getcap /opt/chown
        su bob -c '/opt/chown agent /s/f'; stat -c %U /s/f""",
    "tar keeps owners": "tar -C / -cf /s.tar s; tar -C /mnt -xf /s.tar; stat -c %U:%G /mnt/s/f",
    # Files.
    "links and pipes": "cd /mnt; touch a; ln a b; ln -s a c; mkfifo d; stat -c '%F %h' a c d",
    "move an image's folder": "mv /usr/share/common-licenses /usr/share/l && ls /usr/share/l",
    "remake an image's folder": "rm -r /etc/skel && mkdir /etc/skel && ls -A /etc/skel",
    "attributes": """python3 -c "import os; os.setxattr('/f', 'user.a', b'1')
print(os.getxattr('/f', 'user.a'))" """,
    "flock": "flock /f flock -n /f true; echo $?",
    "/etc/hosts": "echo '127.0.0.9 db' >> /etc/hosts && getent hosts db",
    "chroot": "chroot / id -u",
    "mount": "mount -t tmpfs none /mnt 2>/dev/null; echo $?",
    # Services.
    "postgres": f"""{quietly("service postgresql start")}
        {once_ready("su - postgres -c 'psql -Atc select+42'")}""",
    "nginx on port 80": f"nginx; {once_ready('curl -sf localhost >/tmp/page')}; head -4 /tmp/page",
    "stop a service": f"{quietly('service nginx stop')}; curl -s localhost; echo $?",
    "a user's low port": """su bob -c "python3 -c 'import socket
print(socket.create_server((str(), 443)).getsockname())'" """,
    "crontab": "su bob -c 'echo \"@daily true\" | crontab - && crontab -l'",
    "ps": "pgrep -u postgres -o -l postgres | cut -d' ' -f2",
    # Compilers and interpreters.
    "make and gcc": """mkdir /src && cd /src && echo 'int main() { return 3; }' > m.c
        make m && ./m""",
    "sanitizer": """cd /src; echo 'int main() { int a[1], i = 1; return a[i]; }' > s.c
        gcc -fsanitize=undefined s.c -o s && ./s 2>&1 | head -1""",
    "multiprocessing": "python3 -c 'import multiprocessing as m; print(m.Pool(2).map(abs, [-1]))'",
    "terminal": """python3 -c "import pty; pty.spawn(['sh', '-c', 'test -t 0 && echo yes'])" """,
    "git": """cd /src; git init -q -b main; git add m.c
        git -c user.name=a -c user.email=a@b commit -qm one; git log --format=%s""",
    # /proc, /sys and /dev.
    "processors": "nproc; grep -c ^processor /proc/cpuinfo; cat /sys/devices/system/cpu/online",
    "kernel": "uname -sr; grep MemTotal /proc/meminfo; cat /proc/sys/kernel/ostype",
    "/proc/self": "readlink /proc/self/exe; grep -E '^(Uid|NoNewPrivs)' /proc/self/status",
    "/sys is read-only": "touch /sys/kernel/x /sys/fs/cgroup/x 2>/dev/null; echo $?",
    "sysctl": "(echo 1 > /proc/sys/vm/no-such-setting) 2>/dev/null; echo $?",
    "interfaces": "cat /sys/class/net/lo/mtu; getent hosts localhost | wc -l",
    "devices": """head -c 3 /dev/urandom | wc -c; echo > /dev/null; echo a > /dev/full
        cat <(echo b); echo c > /dev/stdout""",
    "df": "df / >/dev/null && df --output=fstype /dev/shm",
}

# Under Docker, and under Farhand. docs/reference/images.md names each.
DIFFERENT = {
    "raw sockets": (
        "python3 -c 'import socket; socket.socket(2, 3, 1)' 2>/dev/null; echo $?",
        "0",
        "1",
    ),
    "device files": ("mknod /tmp/null c 1 3 2>/dev/null; echo $?", "0", "1"),
    "ids over 65535": ("chown 70000 /f 2>/dev/null; echo $?", "0", "1"),
    "rename of an image's folder": (
        'python3 -c \'import os; os.rename("/etc/opt", "/etc/o")\' 2>/dev/null; echo $?',
        None,  # It depends on the engine's storage.
        "1",
    ),
    "user namespaces": ("unshare --user true 2>/dev/null; echo $?", "1", "0"),
    "the default folder": ("pwd", "/", "/workspace"),
    "owner of /proc and /sys": ("stat -c %U /proc/cpuinfo /sys", "root root", "nobody nobody"),
    "/.dockerenv": ("test -e /.dockerenv; echo $?", "0", "1"),
    "$IS_SANDBOX": ("echo $IS_SANDBOX", "", "1"),
}
