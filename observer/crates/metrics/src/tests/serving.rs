use std::io::Read;
use std::net::{Shutdown, TcpStream};

use super::*;
use crate::server::CONNECTIONS;

fn send(address: SocketAddr, request: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.write_all(request.as_bytes()).unwrap();
    stream
}

/// Until the server closes it, or resets it.
fn answer(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    let _ = stream.read_to_end(&mut bytes);
    String::from_utf8(bytes).unwrap()
}

fn ask(address: SocketAddr, what: &str) -> String {
    answer(send(address, &format!("{what} HTTP/1.1\r\nHost: node\r\n\r\n")))
}

#[test]
fn each_method_and_path_gets_its_status() {
    let (_registry, address) = serve();
    for (what, status) in [
        ("GET /metrics", 200),
        ("GET /metrics?name=x", 200),
        ("GET /healthz", 200),
        ("GET /readyz", 503),
        ("GET /", 404),
        ("GET /metrics/", 404),
        ("POST /metrics", 405),
        ("this is no request", 400),
    ] {
        let answer = ask(address, what);
        assert!(answer.starts_with(&format!("HTTP/1.1 {status} ")), "{what}: {answer}");
        assert_eq!(answer.contains("allow: GET, HEAD\r\n"), status == 405);
    }
}

#[test]
fn head_has_the_headers_of_get_and_no_body() {
    let (_registry, address) = serve();
    let [get, head] = ["GET /metrics", "HEAD /metrics"].map(|request| ask(address, request));
    let length = format!("content-length: {}\r\n", get.split_once("\r\n\r\n").unwrap().1.len());
    assert!(head.contains(&length) && head.ends_with("\r\n\r\n"), "{head}");
    assert!(head.contains("content-type: text/plain; version=0.0.4"), "{head}");
}

#[test]
fn a_client_that_has_closed_its_side_is_answered() {
    let (_registry, address) = serve();
    let stream = send(address, "GET /metrics HTTP/1.0\n\n");
    stream.shutdown(Shutdown::Write).unwrap();
    assert!(answer(stream).contains("stormlog_observer_info"));
}

#[test]
fn stuck_clients_are_closed_to_make_room() {
    let (_registry, address) = serve();
    let mut stuck: Vec<_> = (0..3 * CONNECTIONS).map(|_| send(address, "GET /met")).collect();
    assert!(ask(address, "GET /metrics").starts_with("HTTP/1.1 200 "));
    let mut oldest = stuck.remove(0);
    let _ = oldest.write_all(b"rics HTTP/1.0\r\n\r\n");
    assert_eq!(answer(oldest), "");
}

#[test]
fn a_port_in_use_is_named_with_the_cause() {
    let (_registry, address) = serve();
    let message = MetricsRegistry::listen(address).err().unwrap().to_string();
    assert!(message.contains(&address.to_string()) && message.contains("in use"), "{message}");
}

#[test]
fn the_server_ends_with_the_last_meter() {
    let (registry, address) = serve();
    let (meter, state) = (registry.job(), Arc::downgrade(&registry.state));
    drop(registry);
    assert!(ask(address, "GET /healthz").starts_with("HTTP/1.1 200 "));
    drop(meter);
    // Its task holds the state, as it does the socket.
    let start = Instant::now();
    while state.strong_count() > 0 {
        assert!(start.elapsed().as_secs() < 120, "the server goes on");
        std::thread::yield_now();
    }
}
