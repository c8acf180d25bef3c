//! `test-balancer balancer [flags]`: the services of the `paddler_balancer` crate behind
//! Paddler's own flags. Paddler publishes that library but not the binary that starts it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use paddler_balancer::agent_controller_pool::AgentControllerPool;
use paddler_balancer::balancer_applicable_state_holder::BalancerApplicableStateHolder;
use paddler_balancer::buffered_request_manager::BufferedRequestManager;
use paddler_balancer::compatibility::openai_service as openai;
use paddler_balancer::inference_service as inference;
use paddler_balancer::management_service as management;
use paddler_balancer::reconciliation_service::ReconciliationService;
use paddler_balancer::state_database::{StateDatabase, file::File, memory::Memory};
use paddler_balancer::state_database_type::StateDatabaseType;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::broadcast;
use tokio::task::{JoinSet, LocalSet};
use tokio_util::sync::CancellationToken;
use trzcina::{Service, ServiceShutdownOptions};

struct Flags {
    management_addr: SocketAddr,
    inference_addr: SocketAddr,
    openai_addr: Option<SocketAddr>,
    database: Option<StateDatabaseType>,
    queue_length: i32,
    queue_timeout: Duration,
    item_timeout: Duration,
}

fn read_flags() -> Result<Flags> {
    let mut args = pico_args::Arguments::from_env();
    let command = args.subcommand()?;
    ensure!(command.as_deref() == Some("balancer"), "the only command is `balancer`");

    let mut milliseconds = |flag, default| {
        args.opt_value_from_str(flag)
            .map(|given| Duration::from_millis(given.unwrap_or(default)))
    };
    let flags = Flags {
        queue_timeout: milliseconds("--buffered-request-timeout", 10_000)?,
        item_timeout: milliseconds("--inference-item-timeout", 30_000)?,
        queue_length: args.opt_value_from_str("--max-buffered-requests")?.unwrap_or(30),
        management_addr: args.value_from_str("--management-addr")?,
        inference_addr: args.value_from_str("--inference-addr")?,
        openai_addr: args.opt_value_from_str("--compat-openai-addr")?,
        database: args.opt_value_from_str("--state-database")?,
    };
    let unknown = args.finish();
    ensure!(unknown.is_empty(), "unknown arguments: {unknown:?}");
    Ok(flags)
}

async fn assemble(flags: Flags) -> Result<Vec<Box<dyn Service>>> {
    let (announce, announcements) = broadcast::channel(64);
    let database: Arc<dyn StateDatabase> = match flags.database {
        Some(StateDatabaseType::File(path)) => Arc::new(File::new(announce, path)),
        _ => Arc::new(Memory::new(announce, Default::default())),
    };
    let agents = Arc::<AgentControllerPool>::default();
    let state = Arc::<BalancerApplicableStateHolder>::default();
    let queue = Arc::new(BufferedRequestManager::new(
        agents.clone(),
        flags.queue_timeout,
        flags.queue_length,
    ));
    let inference_configuration = inference::configuration::Configuration {
        addr: flags.inference_addr,
        cors_allowed_hosts: Vec::new(),
        inference_item_timeout: flags.item_timeout,
    };

    let mut services: Vec<Box<dyn Service>> = Vec::new();
    services.push(Box::new(ReconciliationService {
        agent_controller_pool: agents.clone(),
        balancer_applicable_state_holder: state.clone(),
        balancer_desired_state: database.read_balancer_desired_state().await?,
        balancer_desired_state_rx: announcements,
        is_converted_to_applicable_state: false,
    }));
    services.push(Box::new(management::ManagementService {
        agent_controller_pool: agents.clone(),
        balancer_applicable_state_holder: state.clone(),
        buffered_request_manager: queue.clone(),
        chat_template_override_sender_collection: Arc::default(),
        configuration: management::configuration::Configuration {
            addr: flags.management_addr,
            cors_allowed_hosts: Vec::new(),
        },
        embedding_sender_collection: Arc::default(),
        generate_tokens_sender_collection: Arc::default(),
        model_metadata_sender_collection: Arc::default(),
        shutdown_options: ServiceShutdownOptions::default(),
        state_database: database,
        statsd_prefix: "paddler_".into(),
    }));
    services.push(Box::new(inference::InferenceService {
        agent_controller_pool: agents,
        balancer_applicable_state_holder: state,
        buffered_request_manager: queue.clone(),
        configuration: inference_configuration.clone(),
        shutdown_options: ServiceShutdownOptions::default(),
    }));
    if let Some(addr) = flags.openai_addr {
        services.push(Box::new(openai::OpenAIService {
            buffered_request_manager: queue,
            inference_service_configuration: inference_configuration,
            openai_service_configuration: openai::configuration::Configuration { addr },
            shutdown_options: ServiceShutdownOptions::default(),
        }));
    }
    Ok(services)
}

async fn serve(flags: Flags) -> Result<()> {
    let stop = CancellationToken::new();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut running = JoinSet::new();
    for service in assemble(flags).await? {
        running.spawn_local(service.run(stop.clone()));
    }
    tokio::select! {
        _ = terminate.recv() => {}
        // A service only ends early by failing, as when its port is taken.
        Some(ended) = running.join_next() => ended??,
    }
    stop.cancel();
    running.join_all().await.into_iter().collect()
}

#[tokio::main]
async fn main() -> Result<()> {
    // A frame that the balancer cannot parse shows nowhere but in this log.
    simple_logger::init_with_env()?;
    LocalSet::new().run_until(serve(read_flags()?)).await
}
