//! The HTTP server that every mock runs on.

use std::net::SocketAddr;

use axum::{Router, extract::DefaultBodyLimit};
use tokio::{net::TcpListener, sync::oneshot};

/// Serves a router on an ephemeral loopback port, from its own thread, until it is dropped.
pub struct LoopbackServer {
    address: SocketAddr,
    _stop_on_drop: oneshot::Sender<()>,
}

impl LoopbackServer {
    pub fn start(router: Router) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap();
        let (stop_sender, stop_receiver) = oneshot::channel();
        runtime.spawn(axum::serve(listener, router.layer(DefaultBodyLimit::disable())).into_future());
        std::thread::spawn(move || runtime.block_on(stop_receiver));
        Self { address, _stop_on_drop: stop_sender }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}
