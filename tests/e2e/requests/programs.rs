//! Debian's nginx, Redis and PostgreSQL in the pod `{spare}`, and their own clients in the pod `{client}`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;
use viptrace_tests::lab::{DEADLINE, Lab, Role};
use viptrace_tests::traffic::Server;

const PREPARE: &str = "
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -days 2 \
  -subj /CN=web -addext subjectAltName=DNS:web
echo hello >small; head -c 1000000 /dev/zero >large; echo 'select 1' >query";

/// `/hang` goes to a port that accepts nothing, and `/slow` to one that answers late.
const NGINX: &str = "
daemon off; master_process off; user root; pid pid; events {}
http {
  access_log off; root .; ssl_certificate cert; ssl_certificate_key key; ssl_protocols TLSv1.2 TLSv1.3;
  client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
  server {
    listen 8080; listen 8081 http2; listen 8082 proxy_protocol; listen 9443 ssl; listen 9444 ssl http2;
    location /hang { proxy_pass http://127.0.0.1:7001; }
    location /slow { proxy_pass http://127.0.0.1:7002; }
  }
  server { listen 9445 ssl; ssl_protocols TLSv1.2; }
}";

const POSTGRES: &str = r#"
PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -n 1):$PATH
install -d -o nobody pg; install -o nobody -m 600 cert key pg; cd pg
setpriv --reuid nobody initdb --no-sync --auth trust --username lab data
echo 'host all all all trust' >>data/pg_hba.conf
exec setpriv --reuid nobody --pdeathsig QUIT postgres -D data -h '*' -k "$PWD" -c ssl=on \
  -c ssl_cert_file="$PWD/cert" -c ssl_key_file="$PWD/key""#;

/// How long `/slow` takes.
pub(super) const SLOW: Duration = Duration::from_millis(400);

/// They end when this is dropped.
pub(super) struct Programs<'a> {
    lab: &'a Lab,
    folder: TempDir,
    servers: Vec<Child>,
}

impl<'a> Programs<'a> {
    pub(super) fn new(lab: &'a Lab) -> Result<Self> {
        let programs = Self { lab, folder: TempDir::new()?, servers: Vec::new() };
        fs::set_permissions(programs.folder.path(), fs::Permissions::from_mode(0o755))?;
        programs.client(PREPARE)?;
        lab.host(Role::Spare).ip("link set lo up")?;
        Ok(programs)
    }

    pub(super) fn start_nginx(&mut self) -> Result<()> {
        let pod = self.lab.host(Role::Spare);
        self.lab.keep(Server::stuck(pod, "127.0.0.1:7001", 128)?);
        self.lab.keep(Server::tcp(pod, "127.0.0.1:7002", |mut stream| {
            std::thread::sleep(SLOW);
            std::io::Read::read(&mut stream, &mut [0; 1024])?;
            std::io::Write::write_all(&mut stream, b"HTTP/1.0 200 OK\r\n\r\nhello")
        })?);
        fs::write(self.folder.path().join("nginx.conf"), NGINX)?;
        self.start(r#"exec nginx -p "$PWD" -e log -c nginx.conf"#, 9445)
    }

    pub(super) fn start_redis(&mut self) -> Result<()> {
        let script = "exec redis-server --protected-mode no --save '' \
            --tls-port 6380 --tls-cert-file cert --tls-key-file key --tls-auth-clients no";
        self.start(script, 6380)
    }

    pub(super) fn start_postgres(&mut self) -> Result<()> {
        self.start(POSTGRES, 5432)?;
        self.client("until pg_isready -h {spare}; do sleep 0.1; done")
    }

    fn shell(&self, script: &str) -> Command {
        let mut command = Command::new("timeout");
        command.args(["600", "bash", "-ec", &self.lab.family.expand(script)]);
        command.current_dir(&self.folder).env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        command.stdin(Stdio::null());
        command
    }

    fn start(&mut self, script: &str, port: u16) -> Result<()> {
        let (pod, mut command) = (self.lab.host(Role::Spare), self.shell(script));
        command.stdout(Stdio::null()).stderr(Stdio::null());
        self.servers.push(pod.enter(|| Ok(command.spawn()?))?);
        let start = Instant::now();
        while !pod.run("ss -Hltn")?.contains(&format!(":{port} ")) {
            ensure!(start.elapsed() < DEADLINE, "`{script}` does not listen");
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(())
    }

    /// Runs a script in the client's pod. In it, `get` is curl with the server's certificate, and `web` is the server.
    pub(super) fn client(&self, script: &str) -> Result<()> {
        let get =
            r#"get() { curl -fsS -o /dev/null --cacert cert --connect-to web::{spare}: "$@"; }"#;
        let mut command = self.shell(&format!("{get}\n{script}"));
        let output = self.lab.host(Role::Client).enter(|| Ok(command.output()?))?;
        ensure!(
            output.status.success(),
            "`{script}` failed: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(())
    }
}

impl Drop for Programs<'_> {
    fn drop(&mut self) {
        for server in &mut self.servers {
            // `timeout` passes the signal on. Both calls fail only for a child that has ended.
            let _ = kill(Pid::from_raw(server.id().cast_signed()), Signal::SIGTERM);
            let _ = server.wait();
        }
    }
}
