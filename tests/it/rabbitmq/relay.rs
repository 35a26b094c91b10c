//! Stand-ins for a network or a broker that misbehaves. Each listens on a loopback port of its own.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

/// Accepts connections and never answers. Returns its port.
pub async fn silent() -> u16 {
    listen(|client| async move {
        let _kept_open = client;
        std::future::pending().await
    })
    .await
}

/// Forwards to `port`. Once `frozen` is true, connections stay open and carry nothing, and they never recover.
pub async fn freezable(port: u16, frozen: watch::Receiver<bool>) -> u16 {
    listen(move |mut client| {
        let mut frozen = frozen.clone();
        async move {
            let mut broker = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            tokio::select! {
                biased;
                _ = frozen.wait_for(|frozen| *frozen) => {}
                _ = tokio::io::copy_bidirectional(&mut client, &mut broker) => return,
            }
            std::future::pending().await
        }
    })
    .await
}

/// Forwards to `port`, and lets `rewrite` change each piece that a client sends.
pub async fn rewriting(port: u16, rewrite: fn(&mut [u8])) -> u16 {
    listen(move |client| async move {
        let (mut from_client, mut to_client) = client.into_split();
        let (mut from_broker, mut to_broker) = TcpStream::connect(("127.0.0.1", port)).await.unwrap().into_split();
        let upstream = async {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(size @ 1..) = from_client.read(&mut buffer).await {
                rewrite(&mut buffer[..size]);
                _ = to_broker.write_all(&buffer[..size]).await;
            }
        };
        tokio::select! {
            () = upstream => {}
            _ = tokio::io::copy(&mut from_broker, &mut to_client) => {}
        }
    })
    .await
}

async fn listen<F: Future<Output = ()> + Send + 'static>(serve: impl Fn(TcpStream) -> F + Send + 'static) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(serve(client));
        }
    });
    port
}
