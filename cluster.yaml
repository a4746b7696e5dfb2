# Ray cluster launcher, for AWS: a CPU head and multi-GPU workers that share one EFS volume.
# Fill in the REPLACE_ values, run `make cluster`, then see docs/clusters.md.
cluster_name: manyheads
max_workers: 4
idle_timeout_minutes: 10
auth_mode: token  # `ray up` gives every node this machine's token, and makes one if there is none

provider:
  type: aws
  region: us-east-1
  # Nodes get private addresses only, so `ray up` runs from inside the VPC or over a VPN.
  use_internal_ips: true
  # Idle nodes are terminated. Stopped ones would keep their volumes, even after `ray down`.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # the driver runs here, the actors do not
    node_config:
      InstanceType: m7i.2xlarge
      # Ray's default role for the head could not hand the workers theirs.
      IamInstanceProfile: {Name: REPLACE_WITH_PROFILE_FOR_EC2_YOUR_BUCKETS_AND_PASSING_THE_WORKERS_ROLE}
      <<: &node
        ImageId: REPLACE_WITH_UBUNTU_26_04_IMAGE_WITH_NVIDIA_DRIVER_580_OR_NEWER
        SubnetIds: [REPLACE_WITH_PRIVATE_SUBNET_WITH_A_NAT_GATEWAY]
        SecurityGroupIds: [REPLACE_WITH_GROUP_THAT_ADMITS_ONLY_ITSELF_AND_YOU]
        BlockDeviceMappings:
          - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6.12xlarge
      IamInstanceProfile: {Name: REPLACE_WITH_PROFILE_FOR_YOUR_BUCKETS}
      <<: *node

file_mounts:
  ~/manyheads: dist/cluster  # the wheel, and the version of every package that it was built beside

setup_commands:
  - sudo apt-get update -q && sudo apt-get install -qy nfs-common python3.14-venv
  - grep -q ' /shared ' /etc/fstab || echo 'REPLACE_WITH_EFS_DNS_NAME:/ /shared nfs4 nfsvers=4.1,hard,noresvport,_netdev,nofail 0 0' | sudo tee -a /etc/fstab
  - sudo mkdir -p /shared
  # pip would keep an earlier build of the same version.
  - python3.14 -m venv ~/venv && ~/venv/bin/pip uninstall --quiet --yes manyheads
  - cd ~/manyheads && ~/venv/bin/pip install --quiet --requirement requirements.txt
  - grep -q MANYHEADS_CACHE ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH MANYHEADS_CACHE=/shared/cache HF_HOME=/shared/huggingface AWS_REGION=us-east-1' >> ~/.bashrc

# A node that is restarted runs only these. The launcher sets OMP_NUM_THREADS=1, which would hold the driver to one core.
head_start_ray_commands:
  - &mount mountpoint -q /shared || sudo mount /shared
  - sudo chown ubuntu /shared
  - ray stop
  - ulimit -n 65536; unset OMP_NUM_THREADS; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - *mount
  - ray stop
  - ulimit -n 65536; unset OMP_NUM_THREADS; ray start --address=$RAY_HEAD_IP:6379
