//! Hypervisors, as libvirt and the Nodes change under them.

use drover_e2e::{Guest, Lab, attempt, becomes, sh, until};
use serde_json::json;

#[test]
fn the_status_agrees_with_the_host() {
    let lab = Lab::clean();
    let guest = Guest::new("web");
    guest.boot("hv1");
    let (status, id) = (|| lab.get("hv/hv1")["status"].clone(), guest.info("UUID"));
    becomes(&json!([{"id": id, "name": "web", "active": true}]), || status()["instances"].clone());
    sh!("virsh -c hv1 destroy web");
    becomes(&json!([{"id": id, "name": "web", "active": false}]), || status()["instances"].clone());

    let status = status();
    assert_eq!(status["numInstances"], 1);
    assert_eq!(status["libVirtVersion"], sh!("virsh -c hv1 version --daemon | sed -n 's/.*daemon: //p'"));
    assert_eq!(status["capabilities"]["cpus"], sh!("virsh -c hv1 nodeinfo | sed -n 's/^CPU(s): *//p'"));
    assert_eq!(status["operatingSystem"]["kernelRelease"], sh!("uname -r"));
    assert_eq!(status["operatingSystem"]["prettyVersion"], sh!(". /etc/os-release; echo $PRETTY_NAME"));
    assert_eq!([&status["domainCapabilities"]["arch"], &status["capabilities"]["cpuArch"]], ["x86_64"; 2]);
    let offered = &status["domainCapabilities"];
    let reported = sh!("virsh -c hv1 domcapabilities");
    assert!(reported.contains(&format!("<domain>{}</domain>", offered["hypervisorType"].as_str().unwrap())));
    for feature in offered["supportedFeatures"].as_array().unwrap() {
        assert!(reported.contains(&format!("<{} supported='yes'", feature.as_str().unwrap())), "{feature}");
    }
    assert_eq!(status["operatingSystem"]["variantID"], sh!(". /etc/os-release; echo ${{VARIANT_ID:-$ID}}"));
    assert!(offered["supportedCpuModes"].to_string().contains("custom") && offered["supportedDevices"][0].is_string());

    sh!("kubectl taint node hv1 repairs=yes:NoSchedule");
    becomes("repairs=yes:NoSchedule", || lab.condition("hv/hv1", "Tainted")["message"].clone());
    sh!("kubectl taint node hv1 repairs-");
    lab.await_reason("hv/hv1", "Tainted", "NoTaints");
}

#[test]
fn an_outage_is_reported_and_never_taken_for_an_empty_host() {
    let lab = Lab::clean();
    Guest::new("web").boot("hv1");
    becomes(&1, || lab.get("hv/hv1")["status"]["numInstances"].clone());
    for (strike, reason, repair) in [
        ("kill hv1/libvirtd", "LibvirtUnreachable", "start hv1/libvirtd"),
        ("signal STOP hv1/libvirtd", "LibvirtUnreachable", "signal CONT hv1/libvirtd"),
        ("kill hv1/agent", "AgentUnreachable", "start hv1/agent"),
    ] {
        sh!("lab {strike}");
        lab.await_reason("hv/hv1", "Ready", reason);
        assert_eq!(lab.get("hv/hv1")["status"]["numInstances"], 1);
        sh!("lab {repair}");
        lab.await_ready();
    }
    // Events flow again.
    sh!("virsh -c hv1 'destroy web; undefine web'");
    becomes(&0, || lab.get("hv/hv1")["status"]["numInstances"].clone());
}

#[test]
fn a_host_that_is_not_a_node_is_reached_at_its_address_under_its_own_name() {
    let lab = Lab::clean();
    let hand_made = |name: &str| {
        let spec = json!({"agentAddress": "10.77.0.3:16510"});
        json!({"apiVersion": "kvm.c5c3.io/v1", "kind": "Hypervisor", "metadata": {"name": name}, "spec": spec})
    };
    lab.apply(&hand_made("impostor"));
    lab.await_reason("hv/impostor", "Ready", "AgentUnreachable");
    assert!(lab.condition("hv/impostor", "Ready")["message"].as_str().unwrap().contains("certificate"));

    sh!("kubectl label node hv3 node-role.kubernetes.io/hypervisor-; kubectl delete hypervisor impostor hv3");
    lab.apply(&hand_made("hv3"));
    lab.await_ready();
    Guest::new("web").boot("hv3");
    sh!("kubectl drover drain hv3; kubectl drover undrain hv3");
    assert_eq!(lab.domains("hv3"), Vec::<String>::new());
    sh!("kubectl delete hypervisor hv3; kubectl label node hv3 node-role.kubernetes.io/hypervisor=");
    lab.await_ready();
}

#[test]
fn metrics_count_a_drain() {
    let _lab = Lab::clean();
    let metrics = |port: u16| sh!("busybox wget -qO- http://127.0.0.1:{port}/metrics");
    let completed = || {
        let value = |line: &str| line.split_once("result=\"completed\"} ")?.1.parse().ok();
        metrics(8082).lines().find_map(value).unwrap_or(0_u64)
    };
    Guest::new("web").boot("hv1");
    let before = completed();
    sh!("kubectl drover drain hv1");
    assert_eq!(completed(), before + 1);

    // Every series that an alert or the dashboard reads is one that exists.
    sh!("lab start arbiter-controller; lab start cluster-controller");
    for name in sh!("grep -ohE 'drover_[a-z_]+' deploy/chart/files/* | sort -u").lines() {
        let served = |port| attempt!("busybox wget -qO- http://127.0.0.1:{port}/metrics").stdout.contains(name);
        until(name, || [8081, 8082, 8084, 8086].into_iter().any(served));
    }
    sh!("lab kill arbiter-controller; lab kill cluster-controller");
}

#[test]
fn a_crash_a_watchdog_and_an_io_error_each_become_one_event() {
    let (lab, name) = (Lab::clean(), format!("frail{}", sh!("date +%s")));
    let events = |reason: &str| {
        let all = lab.list(&format!("events --field-selector reason={reason}"));
        all.iter().filter(|event| event["message"].as_str().unwrap().starts_with(&name)).count()
    };
    Guest::new(&name).with("DEVICES", "<watchdog model='ib700' action='none'/>").boot("hv1");
    // Arms it with no time to spare.
    sh!("virsh -c hv1 qemu-monitor-command {name} --hmp 'o /b 0x443 15'");
    becomes(&1, || events("GuestWatchdog"));

    sh!("lab on hub kill -KILL $(<$DROVER_LAB/shared/{name}.pid); rm $DROVER_LAB/shared/{name}.{{pid,sock}}");
    // Its BIOS then reads the disk again.
    sh!("virsh -c hv1 reset {name}");
    becomes(&1, || events("GuestIOError"));

    sh!("lab kill hypervisor-controller; lab on hv1 kill -KILL $(<$DROVER_LAB/hv1/run/libvirt/qemu/{name}.pid)");
    sh!("lab start hypervisor-controller");
    becomes(&1, || events("GuestCrashed"));
    assert_eq!(["GuestWatchdog", "GuestIOError"].map(events), [1, 1]);
    assert!(sh!("busybox wget -qO- http://127.0.0.1:8081/metrics").contains("kind=\"GuestCrashed\"} 1"));
}

#[test]
fn each_short_name_leads_to_its_own_kind() {
    let _lab = Lab::running();
    let names = "cpvip=ControlPlaneVirtualSharedIP eb=EtcdBackup evi=Eviction hv=Hypervisor kc=KubernetesCluster \
                 kp=KubernetesProvider kvc=KubevirtConfig m=Machine mc=MachineClass mig=Migration mp=MachineProvider \
                 netconf=NetworkConfiguration netns=NetworkNamespace pxc=ProxmoxConfig vs=VitiStack";
    for (short, kind) in names.split(' ').filter_map(|pair| pair.split_once('=')) {
        assert_eq!(sh!("kubectl explain {short} | sed -n 's/^KIND: *//p'"), kind);
    }
}
